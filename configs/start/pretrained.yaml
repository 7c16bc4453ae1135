# Meta-training goes on to refine it, unless start.learned=false.
learned: true
pretrained: true
head: class_means

learned: false
pretrained: false
head: network

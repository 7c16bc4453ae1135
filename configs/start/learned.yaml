learned: true
pretrained: false
head: network

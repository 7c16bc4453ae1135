name: resnet
depth: 14
width: 8

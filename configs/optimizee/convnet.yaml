name: convnet
filters: 16
width: 32
init_std: 0.01

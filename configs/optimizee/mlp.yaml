name: mlp
width: 20
depth: 1
activation: sigmoid
init_std: 0.01

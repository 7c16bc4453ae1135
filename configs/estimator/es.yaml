name: es
noise: 0.01

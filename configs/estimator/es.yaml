name: es
noise: 0.01
second_order: false

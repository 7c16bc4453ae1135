name: es_single
noise: 0.01
second_order: false

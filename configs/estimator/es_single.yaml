name: es_single
noise: 0.01

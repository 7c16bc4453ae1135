name: pes
noise: 0.01

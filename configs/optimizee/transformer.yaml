name: transformer
width: 48
depth: 2
heads: 4

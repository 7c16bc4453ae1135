# @package _global_
start: {pretrained: true, head: class_means}

# @package _global_
optimizer: null

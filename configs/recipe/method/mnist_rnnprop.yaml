# @package _global_
# Lv et al. 2017 scale each weight at random, so that the rule meets gradients and steps of many sizes.
scaling: 3.0

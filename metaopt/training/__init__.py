"""Unrolls, meta-gradients, the trainer, checkpoints and evaluation."""

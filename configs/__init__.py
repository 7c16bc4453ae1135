"""The Hydra configs, installed as the package `metaopt_configs`."""

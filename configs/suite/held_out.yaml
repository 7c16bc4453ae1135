# Problems that no shipped rule is meta-trained or validated on. They are fixed, so that results stay comparable.
# Each is fitted to its training split: the smaller test split would be learned by heart.
steps: 2000
overrides: [evaluation.tasks=1, evaluation.tuning_tasks=1, evaluation.tune_mean_loss=false]
problems:
  relu_mlp: [task=mnist, task.batch_size=64, optimizee=mlp, optimizee.width=64, optimizee.depth=6,
             optimizee.activation=relu, optimizee.init_std=null, evaluation.split=train]
  tanh_mlp: [task=mnist, task.batch_size=64, optimizee=mlp, optimizee.width=64, optimizee.depth=6,
             optimizee.activation=tanh, optimizee.init_std=null, evaluation.split=train]
  gelu_mlp: [task=cifar10, task.batch_size=64, task.standardize=true, optimizee=mlp, optimizee.width=32,
             optimizee.depth=3, optimizee.activation=gelu, optimizee.init_std=null, evaluation.split=train]
  convnet: [task=cifar10, task.batch_size=64, optimizee=convnet, optimizee.init_std=null, evaluation.split=train]
  resnet: [task=cifar10, task.batch_size=64, task.standardize=true, optimizee=resnet, optimizee.depth=14,
           optimizee.width=8, evaluation.split=train]
  autoencoder: [task=autoencoder, task.dataset=mnist, task.batch_size=64, optimizee=mlp, optimizee.width=48,
                optimizee.depth=5, optimizee.activation=relu, optimizee.init_std=null, evaluation.split=train]
  recurrent: [task=mnist, task.batch_size=64, optimizee=recurrent, optimizee.width=64, evaluation.split=train]
  transformer: [task=text, task.batch_size=32, task.context=64, optimizee=transformer, optimizee.width=48,
                optimizee.depth=2, optimizee.heads=4, evaluation.split=train]

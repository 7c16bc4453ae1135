# Problems for choosing among general rules and their settings, so that `held_out` need not be looked at.
steps: 2000
overrides: [evaluation.tasks=1, evaluation.tuning_tasks=1, evaluation.tune_mean_loss=false, evaluation.split=train,
            task.batch_size=32]
problems:
  elu_mlp: [task=fashion_mnist, task.image_size=14, optimizee=mlp, optimizee.width=48, optimizee.depth=4,
            optimizee.activation=elu, optimizee.init_std=null]
  wide_mlp: [task=fashion_mnist, task.image_size=14, task.standardize=true, optimizee=mlp, optimizee.width=96,
             optimizee.depth=2, optimizee.activation=relu, optimizee.init_std=null]
  conv4: [task=fashion_mnist, optimizee=conv4, optimizee.filters=16]
  resnet: [task=fashion_mnist, task.image_size=14, optimizee=resnet, optimizee.depth=8, optimizee.width=8]
  autoencoder: [task=autoencoder, task.dataset=fashion_mnist, task.image_size=14, optimizee=mlp, optimizee.width=32,
                optimizee.depth=3, optimizee.activation=relu, optimizee.init_std=null]
  recurrent: [task=fashion_mnist, task.image_size=14, optimizee=recurrent, optimizee.width=32]
  transformer: [task=text, task.path=/usr/share/common-licenses/GPL-3, task.context=32, optimizee=transformer,
                optimizee.width=32, optimizee.depth=1, optimizee.heads=2]  # The licence as Debian installs it.

title: "Andrychowicz et al. 2016: Learning to learn by gradient descent by gradient descent"

budgets:
  quick: [trainer.updates=10, trainer.validation_tasks=1, evaluation.tasks=2, evaluation.tuning_tasks=1,
          "evaluation.baselines=[adam]"]
  cpu: []
  paper: []

runs:
  quadratics:
    overrides: [task=quadratics]
    budgets: &quadratics
      cpu: [trainer.updates=6000]
      paper: [trainer.updates=50000]
    minutes: {quick: 0.6, cpu: 2, paper: 12}

  # A network with two layers has first gradients near e^-16. So p is 16, and the LSTM goes on to learn what to do with those.
  mnist_first_stage:
    overrides: [task=mnist, optimizer.p=16, evaluation.tasks=0]
    budgets:
      cpu: [trainer.updates=16000]
      paper: [trainer.updates=50000, trainer.unroll=20]
    minutes: {quick: 0.3, cpu: 10, paper: 60}
  mnist:
    overrides: [task=mnist, optimizer.p=16, init_from=@mnist_first_stage, vanishing=8, meta_optimizer.lr=0.002,
                meta_optimizer.decay_share=0.8, trainer.validate_every=3000]
    budgets: {paper: [evaluation.tasks=100]}
    minutes: {quick: 0.2, cpu: 4, paper: 4}
  mnist_200_steps: &transfer
    command: compare
    overrides: [checkpoint=@mnist, evaluation.steps=200]
    minutes: {quick: 0.05, cpu: 1, paper: 2}
  mnist_40_units: {<<: *transfer, overrides: [checkpoint=@mnist, optimizee.width=40]}
  mnist_two_layers:
    command: compare
    overrides: [checkpoint=@mnist, optimizee.depth=2]
    budgets:  # Its problems differ widely.
      cpu: &many_problems [evaluation.tasks=256, evaluation.tuning_tasks=16]
      paper: *many_problems
    minutes: {quick: 0.05, cpu: 3, paper: 3}
  mnist_relu: {<<: *transfer, overrides: [checkpoint=@mnist, optimizee.activation=relu]}
  updates:
    command: probe
    overrides: [checkpoint=@mnist, "optimizers=[adam]", evaluation.tasks=2]
    minutes: {quick: 0.1, cpu: 0.1, paper: 0.1}

  rnnprop:
    overrides: [task=mnist, optimizer=rnnprop, scaling=3.0]
    budgets:
      cpu: [trainer.updates=8000]
      paper: &paper_length [trainer.updates=50000, trainer.unroll=20, evaluation.tasks=100]
    minutes: {quick: 0.5, cpu: 12, paper: 80}
  rnnprop_200_steps: {<<: *transfer, overrides: [checkpoint=@rnnprop, evaluation.steps=200]}
  rnnprop_40_units: {<<: *transfer, overrides: [checkpoint=@rnnprop, optimizee.width=40]}
  rnnprop_two_layers: {<<: *transfer, overrides: [checkpoint=@rnnprop, optimizee.depth=2]}
  rnnprop_relu: {<<: *transfer, overrides: [checkpoint=@rnnprop, optimizee.activation=relu]}

  cifar10: &cifar
    overrides: [task=cifar10, optimizee=convnet, optimizer=lstm_pair]
    budgets:
      quick: &few_steps [trainer.updates=2, trainer.horizon=4, trainer.unroll=2, evaluation.tasks=1]
      cpu: [trainer.updates=3000]
      paper: *paper_length
    minutes: {quick: 0.5, cpu: 60, paper: 1000}
  cifar5: &cifar_transfer
    command: compare
    overrides: [checkpoint=@cifar10, "task.classes=[0,1,2,3,4]"]
    budgets: {quick: *few_steps}
    minutes: {quick: 0.3, cpu: 20, paper: 40}
  cifar2: {<<: *cifar_transfer, overrides: [checkpoint=@cifar10, "task.classes=[0,1]"]}
  # LSTM-sub never sees the labels that it is scored on.
  lstm_sub:
    <<: *cifar
    overrides: [task=cifar10, optimizee=convnet, optimizer=lstm_pair, "task.classes=[5,6,7,8,9]"]
  lstm_sub_cifar5: {<<: *cifar_transfer, overrides: [checkpoint=@lstm_sub, "task.classes=[0,1,2,3,4]"]}
  lstm_sub_cifar2: {<<: *cifar_transfer, overrides: [checkpoint=@lstm_sub, "task.classes=[0,1]"]}

  # With p=8 the LSTM sees late gradients as they are, and not only their signs.
  art_first_stage:
    overrides: [task=style_transfer, optimizer.p=8, optimizer.scale=0.3, "optimizer.forget_bias=[1,5]", trainer.unroll=32,
                meta_optimizer.lr=0.005, meta_optimizer.clip_norm=0.001, evaluation.tasks=0]
    budgets:
      quick: &small_art [trainer.updates=2, trainer.horizon=4, trainer.unroll=2, task.image_size=32]
      cpu: [trainer.updates=240, trainer.validate_every=240, trainer.validation_tasks=2, task.image_size=32]
      paper: [trainer.updates=20000]
    minutes: {quick: 0.1, cpu: 4, paper: 650}
  art_second_stage:
    overrides: [task=style_transfer, optimizer.p=8, optimizer.scale=0.3, trainer.unroll=32, init_from=@art_first_stage,
                estimator.second_order=true, estimator.weights=last, meta_optimizer.lr=0.003, meta_optimizer.warmup=5,
                meta_optimizer.decay_share=0.5, meta_optimizer.clip_norm=0.001, evaluation.tasks=0]
    budgets:
      quick: *small_art
      cpu: [trainer.updates=200, trainer.validation_tasks=2, task.image_size=32]
    minutes: {quick: 0.1, cpu: 6, paper: 150}
  # Truncation teaches steps that are too short for the whole horizon, so they are doubled.
  art:
    overrides: [task=style_transfer, optimizer.p=8, optimizer.scale=0.6, init_from=@art_second_stage]
    budgets:
      quick: [trainer.updates=0, trainer.horizon=4, trainer.unroll=2, evaluation.tasks=1]
      cpu: [trainer.updates=0, trainer.validation_tasks=1, evaluation.tasks=12, evaluation.tuning_tasks=2,
            evaluation.tune_mean_loss=false, "evaluation.rates=[0.03,3]"]
      paper: [trainer.updates=0, evaluation.tasks=100]
    minutes: {quick: 0.2, cpu: 20, paper: 100}
  art_transfer:
    command: compare
    overrides: [checkpoint=@art, task.style=mosaic, task.image_size=128]
    budgets:
      quick: *few_steps
      cpu: [evaluation.tasks=4, evaluation.tuning_tasks=2]
    minutes: {quick: 0.4, cpu: 40, paper: 400}

  lstm_gac:
    overrides: [task=quadratics, optimizer=lstm_gac]
    budgets: *quadratics
    minutes: {quick: 0.1, cpu: 5, paper: 40}
  ntm_bfgs:
    overrides: [task=quadratics, optimizer=ntm_bfgs]
    budgets: *quadratics
    minutes: {quick: 0.1, cpu: 8, paper: 70}
  appendix:
    command: compare
    overrides:
      - task=quadratics
      - optimizers=[@quadratics,@lstm_gac,@ntm_bfgs,adam,{name:torch.optim.LBFGS,max_iter:1,label:lbfgs}]
      - evaluation.tasks=256
      - evaluation.tuning_tasks=32
    minutes: {quick: 0.1, cpu: 2, paper: 2}

tables:
  - title: Quadratics and MNIST
    figure: ratio
    rows:
      Quadratics: {run: quadratics, published: 0.77}
      MNIST: {run: mnist, published: 0.76}
      MNIST, 200 steps: {run: mnist_200_steps, published: 0.81}
      MNIST, 40 units: {run: mnist_40_units, published: 0.63}
      MNIST, two layers: {run: mnist_two_layers, published: 0.46}
      MNIST, ReLU: {run: mnist_relu, published: 7.4}
    notes:
      - The published ratios are read off the paper's figures. With ReLU, the paper's LSTM fails.
      - On MNIST, p is 16 where the paper has 10, and the last 3,000 updates shrink the first gradients of some problems.
      - &recipe >-
        Meta-training follows metaopt's default recipe for each task, and not the paper's: a zeroed output layer, a
        smaller output scale, and Adam with warmup and decay. budget=paper has the length of the authors' code.
  - title: RNNprop on MNIST
    figure: ratio
    rows:
      MNIST: {run: rnnprop, published: 0.76}
      MNIST, 200 steps: {run: rnnprop_200_steps, published: 0.81}
      MNIST, 40 units: {run: rnnprop_40_units, published: 0.63}
      MNIST, two layers: {run: rnnprop_two_layers, published: 0.46}
      MNIST, ReLU: {run: rnnprop_relu}
    notes:
      - RNNprop (Lv et al. 2017) is meta-trained with random scaling. The published ratios are the LSTM's.
  - title: CIFAR and neural art
    figure: ratio
    rows:
      CIFAR-10: {run: cifar10}
      CIFAR-5: {run: cifar5}
      CIFAR-2: {run: cifar2}
      CIFAR-5, LSTM-sub: {run: lstm_sub_cifar5}
      CIFAR-2, LSTM-sub: {run: lstm_sub_cifar2}
      Neural art: {run: art}
      Neural art, new style at 128 pixels: {run: art_transfer}
    notes:
      - *recipe
      - The art's LSTM ends its training with second derivatives. Its steps are then doubled, as validation suggests.
  - title: Sharing information between coordinates, on quadratics
    figure: loss
    rows:
      LSTM: {run: appendix, method: coordinatewise_lstm}
      LSTM+GAC: {run: appendix, method: lstm_gac}
      NTM-BFGS: {run: appendix, method: ntm_bfgs}
      L-BFGS: {run: appendix, method: lbfgs}
      Adam: {run: appendix, method: adam}
    notes:
      - L-BFGS is torch's, with a tuned rate and one gradient a step.

figures:
  - {title: Quadratics, run: quadratics, picture: curves.png}
  - {title: MNIST, run: mnist, picture: curves.png}
  - {title: "MNIST, 200 steps", run: mnist_200_steps, picture: curves.png}
  - {title: "MNIST, 40 units", run: mnist_40_units, picture: curves.png}
  - {title: "MNIST, two layers", run: mnist_two_layers, picture: curves.png}
  - {title: "MNIST, ReLU", run: mnist_relu, picture: curves.png}
  - {title: "MNIST, ReLU, with RNNprop", run: rnnprop_relu, picture: curves.png}
  - {title: CIFAR-10, run: cifar10, picture: curves.png}
  - {title: CIFAR-5, run: cifar5, picture: curves.png}
  - {title: CIFAR-2, run: cifar2, picture: curves.png}
  - {title: Neural art, run: art, picture: curves.png}
  - {title: "Neural art: the pictures", run: art, picture: pictures.png}
  - {title: "Neural art, new style at 128 pixels", run: art_transfer, picture: curves.png}
  - {title: "Neural art, new style at 128 pixels: the pictures", run: art_transfer, picture: pictures.png}
  - {title: Sharing information between coordinates, run: appendix, picture: curves.png}
  - {title: "The LSTM's update against the gradient, beside Adam's", run: updates, picture: updates.png}

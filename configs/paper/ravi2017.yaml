title: "Ravi and Larochelle 2017: Optimization as a Model for Few-Shot Learning"

budgets:
  quick: [trainer.updates=4, trainer.validation_tasks=4, evaluation.tasks=8, evaluation.tuning_tasks=1]
  cpu: [evaluation.curve_tasks=50]
  paper: []

runs:
  # One classifier of the training classes. At `quick` and `cpu`, every other row starts from it.
  pretrained:
    overrides: [task=miniimagenet, learner=nearest_neighbor]
    budgets:
      cpu: [trainer.updates=15000, trainer.validate_every=5000, learner.train_ways=16, learner.train_shots=4,
            learner.neighbor_loss=2.0, meta_optimizer=adamw, meta_optimizer.lr=0.003,
            meta_optimizer.weight_decay=0.05, meta_optimizer.warmup=100]
      paper: [optimizee.filters=64, task.flip=false, task.shift=0, meta_optimizer.decay=none]
    minutes: {quick: 0.3, cpu: 30, paper: 110}
  nearest_neighbor_5shot:
    command: evaluate
    overrides: [checkpoint=@pretrained, task.shots=5]
    minutes: &scoring {quick: 0.05, cpu: 1, paper: 2}

  finetune_1shot:
    overrides: [task=miniimagenet, optimizer=finetune, pretraining.checkpoint=@pretrained]
    budgets: &finetune
      quick: [trainer.horizon=2]
      cpu: [start.head=zero, trainer.horizon=5, trainer.validation_tasks=30, evaluation.tuning_tasks=30,
            "evaluation.rates=[0.01,0.3]"]
      paper: [optimizee.filters=64, task.batch_norm=support]
    minutes: {quick: 0.1, cpu: 3, paper: 25}
  finetune_5shot:
    overrides: [task=miniimagenet, task.shots=5, optimizer=finetune, pretraining.checkpoint=@pretrained]
    budgets: *finetune
    minutes: {quick: 0.1, cpu: 7, paper: 50}

  # As in the authors' code, Matching Networks train on 5-shot episodes for both columns.
  matching_net_5shot:
    overrides: [task=miniimagenet, task.shots=5, learner=matching_net]
    budgets: &matching
      quick: &shared_start [pretraining.checkpoint=@pretrained]
      cpu: [pretraining.checkpoint=@pretrained, learner.logit_scale=4, meta_optimizer.lr=0.0001, trainer.updates=500]
      paper: [trainer.updates=75000, trainer.validate_every=2500, optimizee.filters=64, optimizee.dropout=0.1,
              task.flip=false, task.shift=0, learner.train_queries=15, meta_optimizer.lr=0.0001,
              meta_optimizer.decay=none]
    minutes: {quick: 0.1, cpu: 2, paper: 400}
  matching_net_1shot:
    command: evaluate
    overrides: [checkpoint=@matching_net_5shot, task.shots=1]
    minutes: *scoring
  matching_net_fce_5shot:
    overrides: [task=miniimagenet, task.shots=5, learner=matching_net_fce]
    budgets: *matching
    minutes: {quick: 0.2, cpu: 5, paper: 2500}
  matching_net_fce_1shot:
    command: evaluate
    overrides: [checkpoint=@matching_net_fce_5shot, task.shots=1]
    minutes: *scoring

  meta_lstm_1shot:
    overrides: [task=miniimagenet, optimizer=meta_lstm, "evaluation.baselines=[]"]
    budgets:
      quick: *shared_start
      cpu: [pretraining.checkpoint=@pretrained, trainer.updates=1500, trainer.validate_every=1500]
      paper: [experiment=ravi2017_1shot]
    minutes: {quick: 0.6, cpu: 8, paper: 350}
  meta_lstm_5shot:
    overrides: [task=miniimagenet, task.shots=5, optimizer=meta_lstm, "evaluation.baselines=[]"]
    budgets:
      quick: *shared_start
      cpu: [pretraining.checkpoint=@pretrained, trainer.updates=600, trainer.validate_every=600]
      paper: [experiment=ravi2017_5shot]
    minutes: {quick: 0.1, cpu: 8, paper: 280}

  maml_1shot:
    overrides: [task=miniimagenet, optimizer=maml, evaluation.steps=10, "evaluation.baselines=[]"]
    budgets: &maml
      quick: [start.pretrained=true, start.head=class_means, pretraining.checkpoint=@pretrained, trainer.meta_batch=1]
      cpu: [start.pretrained=true, start.head=class_means, pretraining.checkpoint=@pretrained, trainer.meta_batch=2,
            optimizer.lr=0.003, meta_optimizer.lr=0.0001, trainer.updates=100]
      paper: [trainer.updates=60000, trainer.validate_every=2500, task.batch_norm=transductive, task.flip=false,
              task.shift=0, meta_optimizer.clip_value=10, meta_optimizer.decay=none]
    minutes: {quick: 0.1, cpu: 3, paper: 950}
  maml_5shot:
    overrides: [task=miniimagenet, task.shots=5, optimizer=maml, evaluation.steps=10, "evaluation.baselines=[]"]
    budgets: *maml
    minutes: {quick: 0.2, cpu: 10, paper: 2500}

  protonet_1shot:
    overrides: [task=miniimagenet, learner=protonet]
    budgets:
      quick: *shared_start
      cpu: &protonet [pretraining.checkpoint=@pretrained, optimizee.feature_norm=2.5, meta_optimizer.lr=0.0003,
                      trainer.updates=500]
      paper: [trainer.updates=20000, trainer.validate_every=2000, optimizee.filters=64, learner.train_ways=30,
              learner.train_queries=15]
    minutes: {quick: 0.1, cpu: 3, paper: 550}
  protonet_5shot:
    overrides: [task=miniimagenet, task.shots=5, learner=protonet]
    budgets:
      quick: *shared_start
      cpu: *protonet
      paper: [trainer.updates=20000, trainer.validate_every=2000, optimizee.filters=64, learner.train_queries=15]
    minutes: {quick: 0.1, cpu: 4, paper: 450}

tables:
  - title: "Table 1: miniImageNet, 5-way 1-shot"
    figure: accuracy
    rows:
      Fine-tuning: {run: finetune_1shot, method: sgd, published: 0.2886, ci95: 0.0054}
      Nearest neighbour: {run: pretrained, published: 0.4108, ci95: 0.0070}
      Matching Network: {run: matching_net_1shot, published: 0.4340, ci95: 0.0078}
      Matching Network FCE: {run: matching_net_fce_1shot, published: 0.4356, ci95: 0.0084}
      Meta-Learner LSTM: {run: meta_lstm_1shot, published: 0.4344, ci95: 0.0077}
      MAML: {run: maml_1shot, published: 0.4870, ci95: 0.0184}
      ProtoNet: {run: protonet_1shot, published: 0.4942, ci95: 0.0078}
    notes: &notes
      - MAML's published value is from Finn et al. 2017 and is transductive. ProtoNet's is from Snell et al. 2017.
      - budget=paper follows each method's own network and recipe. The other budgets use 32 filters, flips and shifts,
        and every row goes on from the network of the nearest neighbour. Their ProtoNet has features of a fixed length.
  - title: "Table 1: miniImageNet, 5-way 5-shot"
    figure: accuracy
    rows:
      Fine-tuning: {run: finetune_5shot, method: sgd, published: 0.4979, ci95: 0.0079}
      Nearest neighbour: {run: nearest_neighbor_5shot, published: 0.5104, ci95: 0.0065}
      Matching Network: {run: matching_net_5shot, published: 0.5109, ci95: 0.0071}
      Matching Network FCE: {run: matching_net_fce_5shot, published: 0.5531, ci95: 0.0073}
      Meta-Learner LSTM: {run: meta_lstm_5shot, published: 0.6060, ci95: 0.0071}
      MAML: {run: maml_5shot, published: 0.6311, ci95: 0.0092}
      ProtoNet: {run: protonet_5shot, published: 0.6820, ci95: 0.0066}
    notes: *notes

figures:
  - {title: "The gates of the Meta-Learner LSTM, 1-shot", run: meta_lstm_1shot, picture: gates.png}
  - {title: "The gates of the Meta-Learner LSTM, 5-shot", run: meta_lstm_5shot, picture: gates.png}

_target_: examples.own_estimator.Discounted
name: discounted
discount: 0.8

_target_: examples.own_network.Listener
width: 16

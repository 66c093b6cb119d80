# Your own nn.Module: backbone._target_=my_nets.Net, with its arguments as +backbone.depth=3.
_target_: ???
frozen: false

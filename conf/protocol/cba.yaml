# @package _global_
# Wang et al.'s, which the defaults are.
protocol: cba

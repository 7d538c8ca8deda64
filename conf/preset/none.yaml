# @package _global_
# A preset changes several groups at once. This one changes nothing.

"""The life of a call: choose a target, wait for admission, send, judge, deliver or go round."""

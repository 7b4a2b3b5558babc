"""Turns the judged answers to one prompt, which have scores, ranks or labels, into a method's groups.

gathering.py brings together the rows that share a prompt, judging.py decides which answers are good and which beats
which, and fitting.py builds the groups. survey.py finds what can only be told from a whole source.
"""

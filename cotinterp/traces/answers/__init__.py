"""Reading the answer that a text states, and grading it.

`parsing` is the entry point. It finds `statements` of an answer in the writer's `voice`, and reads
each as one of the `choices`, or among free-form `values`, which may be in `boxes`. `graders`
compare two answers, through the `verifier` where that takes algebra.
"""

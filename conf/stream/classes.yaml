# A few new classes in each task, as in the paper.
name: classes

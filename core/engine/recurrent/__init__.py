"""Runs the recurrent and convolutional layers of hybrid models over a prefix tree.

The model sees one row that holds every node of the tree, so its own code would carry state from the
end of one branch into the next. The functions here give each branch the state of its parent.
"""

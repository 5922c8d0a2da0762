"""The kernel IR: nodes, the op table, gradients and the loop schedule. Standard library only."""

"""One printer per back end. They import the IR alone."""

"""Networks from other libraries as `net(x, t)`. None of those libraries is imported."""

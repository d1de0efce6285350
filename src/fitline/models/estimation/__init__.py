"""The estimators, and the two independent ways to fit them: directly and by gradient descent."""

"""Copies runs from a store to MLflow. Only the sender's subprocess imports MLflow."""

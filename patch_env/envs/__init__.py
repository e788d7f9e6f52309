"""The Gymnasium and Stable-Baselines3 adapters around batched episodes."""

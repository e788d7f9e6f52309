"""Training across images, stored policies, and the Stable-Baselines3 integration."""

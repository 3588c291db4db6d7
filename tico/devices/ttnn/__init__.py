"""The devices that run a Program. They share one executor, and each is a `Device` behind it."""

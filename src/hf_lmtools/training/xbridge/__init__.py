"""Trains a bridge."""

"""Fits and scores the cost model behind `devtime.predict`."""

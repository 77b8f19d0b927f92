"""The feature types: functions from pixels to points and descriptors."""

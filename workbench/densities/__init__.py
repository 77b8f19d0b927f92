"""Each category's density and its share of a region, with the group as the unit of replication."""

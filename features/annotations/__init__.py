"""Photos with boxes, as annotation tools export them.

`survey` works out which format a path holds. That format's reader turns each file into sheets,
where a sheet is one photo's boxes. `locating` finds the photos, and `annotated` checks the result
and reports anything that was not used.
"""

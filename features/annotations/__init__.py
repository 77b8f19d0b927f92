"""Photos with boxes, as annotation tools export them.

`survey` works out what a path is. Each format's reader turns one file into sheets of boxes,
`locating` finds their photos, and `annotated` checks the result and accounts for everything.
"""

"""What the operator has written in $MUR_HOME, as frozen models: settings, capsules, fleets and models.

`catalog.Catalog` is the way in. Only `editing` and `install` write, and only beneath $MUR_HOME.
"""

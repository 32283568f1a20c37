"""What raydlio wrote, who is using it, and its removal.

A job leaves a `Record` in the folder that it works in. While the job lives, that is its `Lease`.
Afterwards it keeps the `Recipe` of the files, from which `Proof` makes their bytes again.
`Removal` deletes nothing without that proof.
"""

"""What raydlio wrote, who is using it, and its removal.

A job leaves a `LeaseRecord` in the folder that it works in. While the job lives, the record is its
`Lease`. Afterwards it keeps the `Recipe` of the files, from which `Proof` generates their bytes
again. `Removal` deletes nothing without that proof.
"""

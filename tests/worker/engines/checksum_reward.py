def checksum(completion_ids, **_):
    """A reward that any change of any token moves."""
    return [
        sum(place * token for place, token in enumerate(ids, 1)) % 997 / 997
        for ids in completion_ids
    ]

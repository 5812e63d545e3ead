"""The data of one task on its way from updates to the statistics of the whole job."""

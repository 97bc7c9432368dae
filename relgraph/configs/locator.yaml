# Tune the starter locator on your own phrases. Give --phrases and --photos.
task: locating

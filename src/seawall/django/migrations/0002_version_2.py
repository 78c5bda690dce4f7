from django.db import migrations

from seawall.django._tables import ShippedSQL, describe_old_failures


class Migration(migrations.Migration):
    dependencies = (("seawall", "0001_initial"),)
    operations = (
        ShippedSQL(version=2),
        migrations.RunPython(describe_old_failures, migrations.RunPython.noop),
    )

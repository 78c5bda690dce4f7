from django.db import migrations

from seawall.django._tables import ShippedSQL


class Migration(migrations.Migration):
    initial = True
    operations = (ShippedSQL(version=1),)

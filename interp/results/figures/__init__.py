"""Drawing a result's views with plotly, and exporting them at their true size."""

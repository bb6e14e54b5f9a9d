"""Will a flight from New York be late? A random forest on Spark, from the raw columns."""

from pathlib import Path

import sparkforest as sf

spark = sf.local_session()
flights = spark.read.parquet(str(Path(__file__).with_name("flights.parquet")))
training, test = flights.randomSplit([0.75, 0.25], seed=0)

model = sf.RandomForestClassifier(labelCol="late").fit(training)

model.transform(test).select("carrier", "dest", "hour", "late", "prediction").show(5)
metrics = model.evaluate(test).metrics
print(f"On {metrics['rows']:,} unseen flights: AUC {metrics['auc']:.3f}, ", end="")
print(f"accuracy {metrics['accuracy']:.3f}\n\nTop features:")
print(model.importances.head(5).round(3).to_string())

"""Problems in the forms that other libraries take: Gymnasium's environments and QuantEcon's arrays."""

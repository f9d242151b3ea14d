locale: es_ES
currency: EUR
tax_rates: [21, 4]
money_formats: ["{} €", "{} €", "{} EUR"]
date_formats: [dd/MM/y, dd-MM-y, "d 'de' MMMM 'de' y", dd/MM/yy]
invoice_numbers: ["F{year}/####", "A-00####", "{year}-0###", "FV-#####"]
order_numbers: ["PED-#####", "P{year}/###", "45000#####"]
tax_ids: ["B4#######", "ESB8#######", "B-5#######"]
accounts: ["ES## 3### #### #### #### ####"]
phones: ["96# ### ###", "+34 91# ## ## ##"]
banks: ["Caja Rural de Valdeolmo, BIC CRVOESMM", "Banco del Almendral, BIC BALMESBB"]
registrations: ["Registro Mercantil, tomo 4###, folio 1##, hoja 6####"]
names: [Peñalba, Arrieta y Soler, Montesol, Valdecasas, Olmedo, Ribagorza, Ibáñez, Torreluna]
vendors: ["Suministros {}, S.L.", "{} Ofimática, S.L.U.", "{} Sistemas S.L."]
customers: ["Construcciones {}, S.L.", "Clínica {} S.L.P.", "{} Logística, S.L.", "Bodegas {}, S.L."]
streets: ["C/ Mayor, 1#, 2.º B", "Avda. de la Industria, 4#", "Pol. Ind. El Olivar, nave 2#"]
towns: [46014 Valencia, 28037 Madrid, 50014 Zaragoza, 41007 Sevilla]
units: {piece: ud., box: caja, hour: h, length: m}
goods:
  paper: Papel A4 de 80 g
  toner: "Tóner negro TK-5##"
  cable: Cable de red categoría 6
  monitor: "Monitor de 27 pulgadas V###"
  chair: "Silla de oficina E## con respaldo de malla, apoyo lumbar regulable y ruedas para suelos duros"
  lamp: "Lámpara de mesa LED L###"
  folders: Archivadores de palanca
  fitting: Mano de obra de instalación
  support: Mantenimiento preventivo de los equipos, con actualizaciones y revisión de las copias de seguridad
  training: Formación de usuarios
  book: Libro de prevención de riesgos
labels:
  title: [FACTURA, Factura]
  number: [N.º de factura, Factura nº, Número de factura, Número]
  date: [Fecha, Fecha de factura, Fecha de emisión, Fecha de expedición]
  due: [Vencimiento, Fecha de vencimiento, Fecha vto.]
  order: [N.º de pedido, Su pedido, Pedido]
  customer_number: [Cód. cliente, N.º de cliente]
  delivery: [Fecha de entrega, Fecha de operación]
  vendor: [Emisor, Datos del emisor, Proveedor]
  customer: [Cliente, Datos del cliente, Facturar a]
  ship_to: [Dirección de entrega, Enviar a]
  tax_id: [CIF, NIF, C.I.F.]
  customer_tax_id: [NIF del cliente, CIF cliente]
  phone: [Tel., Teléfono, Tfno.]
  account: [IBAN, Cuenta, N.º de cuenta]
  position: [N.º, Línea]
  article: [Código, Ref.]
  description: [Concepto, Descripción, Artículo]
  quantity: [Cantidad, Cant., Uds.]
  unit: [Unidad, Medida]
  unit_price: [Precio, Precio unitario, Precio ud.]
  tax_rate: ["% IVA", IVA]
  amount: [Importe, Total, Subtotal]
  subtotal: [Base imponible, Total sin IVA, Subtotal]
  tax: ["IVA {rate} %", "Cuota IVA ({rate}%)", "{rate}% I.V.A."]
  tax_total: [Total IVA]
  total: [Total factura, TOTAL, Importe total]
  prepaid: [Anticipo, Entregado a cuenta]
  balance: [Pendiente de pago, Total a pagar, Importe pendiente]
  carried: [Suma y sigue]
  page: ["Página {page} de {pages}", "Pág. {page}/{pages}"]
  subject: ["Factura n.º {number} de fecha {date}", "Asunto: factura {number} del {date}"]
  opening: ["Estimados señores: les detallamos los artículos y servicios suministrados."]
  order_sentence: ["Esta factura corresponde a su pedido {order}.", "Según su pedido n.º {order}."]
  due_sentence: ["Rogamos efectúen el pago antes del {due}.", "Pago por transferencia con vencimiento el {due}."]
  terms_sentence: ["Forma de pago: transferencia a {days} días.", "Pago a {days} días fecha factura."]
  closing: [Atentamente, Gracias por su confianza.]

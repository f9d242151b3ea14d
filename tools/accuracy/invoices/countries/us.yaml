locale: en_US
currency: USD
tax_rates: [8.25]
money_formats: ["${}", "${}", "USD {}"]
date_formats: [MM/dd/y, M/d/y, "MMMM d, y", "MMM d, y"]
invoice_numbers: ["INV-#####", "1####", "{year}-0###", "00######"]
order_numbers: ["PO-#####", "45000#####", "7####"]
tax_ids: ["47-#######", "83-#######"]
accounts: ["4#########"]
phones: ["(614) 555-01##", "512-555-01##"]
banks: [First Prairie Savings Bank, Tri-Lakes Commerce Bank]
registrations: ["Seller's permit 1##-######", "Vendor license 25-######"]
names: [Halvorsen, Redpine, Copper Creek, Winslow & Tate, Bluestem, Garrity, Northfork, Kessler-Boyd]
vendors: ["{} Office Systems, Inc.", "{} Supply Co.", "{} Technical Services LLC"]
customers: ["{} Dental Group", "{} Logistics Corp.", "{} Architects LLP", "{} Foods, Inc."]
streets: ["1### Commerce Drive", "4## W. Alder Street, Suite 2#0", "7# Foundry Road"]
towns: ["Columbus, OH 43215", "Austin, TX 78745", "Fresno, CA 93721", "Tulsa, OK 74103"]
units: {piece: ea, box: box, hour: hr, length: ft}
goods:
  paper: Copy paper, letter, 20 lb
  toner: "Toner cartridge TK-5##, black"
  cable: Cat 6 network cable
  monitor: '27" monitor, model V###'
  chair: "Ergonomic task chair E##, with mesh back, adjustable lumbar support and casters for hard floors"
  lamp: "LED desk lamp L-###"
  folders: Hanging file folders
  fitting: On-site installation
  support: Remote support and preventive maintenance of workstations, including security updates and backup checks
  training: Staff training
  book: User handbook
labels:
  title: [INVOICE, Invoice, Sales Invoice]
  number: ["Invoice #", Invoice No., Invoice Number]
  date: [Invoice Date, Date, Date of Issue]
  due: [Due Date, Payment Due, Due]
  order: [P.O. Number, "PO #", Customer PO, Purchase Order]
  customer_number: [Customer ID, "Account #", Customer No.]
  delivery: [Ship Date, Delivery Date, Service Date]
  vendor: [From, Remit To, Sold By]
  customer: [Bill To, Sold To, Billed To]
  ship_to: [Ship To, Deliver To]
  tax_id: [EIN, Federal Tax ID]
  customer_tax_id: [Customer Tax ID, Customer EIN]
  phone: [Phone, Tel.]
  account: [Account No., ACH account]
  position: ["#", Line]
  article: [SKU, "Item #", Part No.]
  description: [Description, Product/Service, Item Description]
  quantity: [Qty, Quantity, Qty Shipped]
  unit: [UOM, Unit]
  unit_price: [Unit Price, Rate, Price Each]
  tax_rate: [Tax %, Tax Rate]
  amount: [Amount, Line Total, Ext. Price]
  subtotal: [Subtotal, Sub-Total, Total Before Tax]
  tax: ["Sales Tax ({rate}%)", "Tax ({rate}%)", Sales Tax]
  tax_total: [Total Tax]
  total: [Total, Invoice Total, TOTAL]
  prepaid: [Payments/Credits, Less Deposit, Amount Paid]
  balance: [Balance Due, Amount Due]
  carried: [Carried forward, Balance forward]
  page: ["Page {page} of {pages}"]
  subject: ["Invoice {number} dated {date}", "Re: Invoice #{number} of {date}"]
  opening: [Thank you for your business. Your charges are itemized below.]
  order_sentence: ["This invoice covers your purchase order {order}.", "Supplied under PO {order}."]
  due_sentence: ["Please remit payment by {due}.", "Payment is due on {due}."]
  terms_sentence: ["Terms: Net {days}", "Payment is due within {days} days."]
  closing: [Sincerely, We appreciate your business!]
